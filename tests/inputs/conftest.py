import astropy.units as u
import numpy as np
import pint
import pytest
import unyt
import xarray as xr

REGISTRY = pint.UnitRegistry()


@pytest.fixture(
    params=[
        u.Quantity,
        lambda values, unit: REGISTRY.Quantity(np.asarray(values), unit),
        lambda values, unit: np.asarray(values, float) * unyt.Unit(unit),
        lambda values, unit: xr.DataArray(values, attrs={"units": unit}),
        lambda values, unit: xr.DataArray(REGISTRY.Quantity(np.asarray(values), unit)),
    ],
    ids=["astropy", "pint", "unyt", "xarray", "pint in xarray"],
)
def quantity(request):
    return request.param
