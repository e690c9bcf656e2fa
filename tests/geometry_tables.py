"""Arrow tables with a GeoArrow column, which pyarrow writes as Parquet's GEOMETRY or GEOGRAPHY type."""

import json

import pyarrow as pa
import shapely


class WkbType(pa.ExtensionType):
    def __init__(self, serialized_metadata):
        self.serialized_metadata = serialized_metadata
        super().__init__(pa.binary(), "geoarrow.wkb")

    def __arrow_ext_serialize__(self):
        return self.serialized_metadata

    @classmethod
    def __arrow_ext_deserialize__(cls, storage_type, serialized):
        return cls(serialized)


def make_wkb_table(geometries, **metadata):
    storage = pa.array(shapely.to_wkb(geometries, flavor="iso"), pa.binary())
    return pa.table({"geometry": WkbType(json.dumps(metadata).encode()).wrap_array(storage)})
