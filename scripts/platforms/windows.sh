# Sourced by scripts/test-on: Windows Python under wine, from conda-forge.

target=win-amd64 drive=Z:
# Wine 8 lacks a library that recent Rust code links to, so neither Polars nor the LAZ decoder loads.
# The ignored files need those, or libraries that list_requirements omits.
tests=(
    tests/{store,loader,search,readers,cli,remote} tests/test_sharing.py
    tests/kernels/test_operations.py tests/compiler/test_calls.py
    --ignore=tests/{loader/test_columns,readers/test_{clouds,grids,memory},store/test_released_pickles}.py
    --ignore=tests/remote/test_{pickles,s3,servers,stores,tls}.py -k "not (a.laz or unchunked_laz or decompressor_panic)"
)

set_up_platform() {
    command -v wine >/dev/null || install_system_packages wine wine64
    install_python win-64
    # pip evaluates environment markers for the host, so Windows-only dependencies are listed here.
    install_wheels env/Lib/site-packages --platform win_amd64 colorama tzdata

    # The C runtime is Microsoft's own, from the environment. Wine 8 crashes in propsys, so that is disabled.
    write_launcher <<END
export WINEPREFIX="$PWD/wine" WINEDEBUG=-all WINEPATH="Z:$PWD/env;Z:$PWD/env/Library/bin"
export WINEDLLOVERRIDES="ucrtbase,vcruntime140,vcruntime140_1,msvcp140=n,b;mscoree,mshtml,propsys,winedbg.exe=d"
exec wine "$PWD/env/python.exe" "\$@"
END
    WINEPREFIX="$PWD/wine" WINEDEBUG=-all WINEDLLOVERRIDES="mscoree,mshtml=d" wine winecfg -v win10
}

run_tests() {
    run_pytest "$@"
}
