"""VOTable, the XML table format of the Virtual Observatory."""

from pathlib import Path
from xml.parsers import expat

from astropy.io import votable
from astropy.utils.data import get_readable_fileobj

from ...inputs.sky_frames import DeclaredFrames, SkyFrame, infer_system
from ..coordinate_columns import deduplicate_names
from ..options import ReadOptions
from .astropy_table import SkySource, open_astropy_source
from .members import select_member


def open_votable_source(path: str, member: str | None, options: ReadOptions) -> SkySource:
    """`member` is a table's name, or its number from 0."""
    with get_readable_fileobj(Path(path).absolute(), encoding="binary") as file:
        parser = expat.ParserCreate()
        parser.StartElementHandler = _reject_links
        parser.ParseFile(file)
        file.seek(0)
        document = votable.parse(file, verify="ignore")
    tables = list(document.iter_tables())
    names = deduplicate_names([table.name or table.ID or str(index) for index, table in enumerate(tables)])
    if member and member not in names and member in map(str, range(len(names))):
        member = names[int(member)]
    element = tables[names.index(select_member(path, member, names, "table"))]
    table = element.to_table(use_names_over_ids=True)

    systems = {coosys.ID: _make_frame(coosys) for coosys in document.iter_coosys()}
    group_refs = {
        entry.ref: group.ref
        for group in element.iter_groups()
        for entry in group.entries
        if isinstance(entry, votable.tree.FieldRef)
    }
    fields = dict(zip(table.colnames, element.fields))
    frames = {name: systems.get(field.ref) or systems.get(group_refs.get(field.ID)) for name, field in fields.items()}
    # A COOSYS that no column refers to applies to the entire table.
    unreferenced = [] if any(frames.values()) else _find_systems_in_scope(document, element)
    table_frames = {*map(_make_frame, unreferenced)}
    default_frame = next(iter(table_frames), None)
    if len(table_frames) > 1:
        default_frame = SkyFrame(" or ".join(sorted(frame.system for frame in table_frames)))
    ucds = {name: field.ucd or "" for name, field in fields.items()}
    for name, field in fields.items():
        if field.xtype in ("hms", "dms") and table[name].dtype.kind in "SUO":
            table[name].unit = "hourangle" if field.xtype == "hms" else "deg"
    return open_astropy_source(table, options, path, DeclaredFrames(ucds, frames, default_frame))


def _make_frame(coosys: votable.tree.CooSys) -> SkyFrame:
    system, equinox = coosys.system, coosys.equinox or ""
    if not system or system.upper() == "EQUATORIAL":
        system = infer_system(equinox) if equinox else "ICRS"
    return SkyFrame(system, equinox, coosys.epoch or "")


def _find_systems_in_scope(
    parent: votable.tree.VOTableFile | votable.tree.Resource, table: votable.tree.TableElement
) -> list[votable.tree.CooSys]:
    """Return the COOSYS elements of the innermost resource around `table` that has any."""
    for resource in parent.resources:
        if any(candidate is table for candidate in resource.iter_tables()):
            return _find_systems_in_scope(resource, table) or _find_shared_systems(parent)
    return _find_shared_systems(parent)


def _find_shared_systems(parent: votable.tree.VOTableFile | votable.tree.Resource) -> list[votable.tree.CooSys]:
    """Return the COOSYS elements of `parent`, and of those of its resources that hold no table."""
    resources = [resource for resource in parent.resources if not any(True for _ in resource.iter_tables())]
    nested_systems = (coosys for resource in resources for coosys in resource.iter_coosys())
    return [*parent.coordinate_systems, *nested_systems]


def _reject_links(tag: str, attributes: dict[str, str]) -> None:
    """astropy would follow a link to any host or file."""
    if tag.endswith("STREAM") and any(name.endswith("href") for name in attributes):
        raise ValueError("the rows are in a linked file, which is not followed; save them inline")
