# Sourced by scripts/test-on: conda-forge's ARM64 Python under qemu, on Debian's C library.

target=linux-aarch64 drive=
# Emulation is about six times slower, so these are the tests that depend most on the compiled kernels.
tests=(
    tests/kernels/test_operations.py tests/compiler/test_calls.py
    tests/loader/test_{build,update,merge}.py
    tests/search/test_against_scan.py::test_{every_search,deep_trees}
    tests/search/test_batch_strategies.py::test_{guessed_bounds_and_ties,prefiltered_leaves}_match_a_scan
    tests/search/test_batch_strategies.py::test_the_brute_force_scan_matches_a_scan
    tests/search/test_packets.py::test_{any_scale_and_offset_matches_a_scan,ties_and_near_ties_on_a_lattice}
    tests/search/test_{clusters.py::test_labels,boxes.py::test_boxes}_match_linear_scan
    tests/search/test_{covariances.py::test_slope_at_large_coordinate_offset,density.py::test_spheres}
    tests/search/test_polygons.py::test_points_within_a_few_ulps_of_an_edge
    tests/store/test_format.py
    tests/readers/test_formats.py
    tests/cli/test_{index_files,search_commands}.py
    'tests/test_sharing.py::test_process_pools[spawn]'
)

# Runs apt with a private state directory, to avoid adding a second architecture to the host.
run_apt() {
    local architecture=$1 state=$PWD/apt-$1
    shift
    mkdir -p "$state/lists/partial" "$state/archives/partial"
    touch "$state/status"
    apt-get -qq -o "APT::Architecture=$architecture" -o "APT::Architectures=$architecture" \
        -o "Dir::State::Lists=$state/lists" -o "Dir::State::status=$state/status" -o "Dir::Cache=$state" \
        -o "Dir::Cache::archives=$state/archives" -o Dir::Etc::Parts=/dev/null \
        -o "APT::Sandbox::User=$(id -un)" -o APT::Keep-Downloaded-Packages=true "$@"
}

# unpack_packages DIRECTORY ARCHITECTURE PACKAGE...
unpack_packages() {
    local directory=$1 architecture=$2
    shift 2
    run_apt "$architecture" update
    run_apt "$architecture" install --yes --download-only --no-install-recommends "$@"
    for package in "apt-$architecture"/archives/*.deb; do dpkg-deb --extract "$package" "$directory"; done
    rm -r "apt-$architecture"
}

set_up_platform() {
    unpack_packages qemu "$(dpkg --print-architecture)" qemu-user-static
    unpack_packages root arm64 libc6 libstdc++6 libgomp1 tzdata
    install_python linux-aarch64
    install_wheels "env/lib/python$python_version/site-packages" lazrs \
        --platform manylinux_2_28_aarch64 --platform manylinux_2_27_aarch64 --platform manylinux2014_aarch64

    # -0 makes the launcher sys.executable, so that child processes are emulated too.
    write_launcher <<END
export PYTHONHOME="$PWD/env" QEMU_CPU="\${QEMU_CPU:-neoverse-n1}"
exec "$PWD/qemu/usr/bin/qemu-aarch64-static" -L "$PWD/root" -0 "\$0" "$PWD/env/bin/python$python_version" "\$@"
END
}

run_tests() {
    echo "With NEON, as on Graviton 2:"
    run_pytest "$@"
    echo "With SVE, as on Graviton 4:"
    QEMU_CPU=max,sve128=on run_pytest "$@"
}
