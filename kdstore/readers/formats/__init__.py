"""One module per file format, and the code that several formats share. `registry` imports them on demand."""

HDF5_SUFFIXES = ".h5 .hdf5 .hdf .he5"
