# Sourced by the other scripts: enters the project's directory and its virtual environment, .venv.
# The interpreter has the version in .python-version. $PYTHON can give its path.

cd "$(dirname "$0")/.."
python_version=$(cat .python-version)

# has_python_version INTERPRETER [VERSION]. A free-threaded build has a version such as 3.14t.
has_python_version() {
    [ "$("$1" -c 'import sys; print("%d.%d%s" % (*sys.version_info[:2], sys.abiflags))' 2>/dev/null)" \
        = "${2:-$python_version}" ]
}

# Runs uv, from a private environment if it is not on the PATH.
run_uv() {
    if command -v uv >/dev/null; then
        uv "$@"
        return
    fi
    uv_environment=$PWD/.venv-uv
    if ! "$uv_environment/bin/uv" --version >/dev/null 2>&1; then
        # In the project's directory, pyenv's python3 fails if the version in .python-version is missing.
        (cd / && python3 -m venv --clear "$uv_environment") >&2 || return
        install_packages "$uv_environment" uv >&2 || return
    fi
    "$uv_environment/bin/uv" "$@"
}

# find_python VERSION prints an interpreter's path. uv downloads one if none is installed.
find_python() {
    pyenv_root=${PYENV_ROOT:-$HOME/.pyenv}
    for candidate in "${PYTHON:-}" "python$1" python3 "$pyenv_root/versions/${1%t}"*/bin/python; do
        if has_python_version "$candidate" "$1"; then
            "$candidate" -c 'import sys; print(sys._base_executable)'
            return
        fi
        [ "$candidate" != "${PYTHON:-}" ] || [ -z "$candidate" ] || echo "Ignoring \$PYTHON: it is not Python $1" >&2
    done
    echo "Python $1 is not on the PATH; getting it with uv ..." >&2
    run_uv python find --system --no-project "$1" 2>/dev/null && return
    run_uv python install --no-bin "$1" >&2 && run_uv python find --system --no-project "$1" && return
    echo "uv could not get Python $1. Install it, or set \$PYTHON to its path." >&2
    return 1
}

# create_environment DIRECTORY, unless it exists with the right version.
create_environment() {
    if ! has_python_version "$1/bin/python" || [ ! -x "$1/bin/pip" ]; then
        base_python=$(find_python "$python_version")
        echo "Creating $1 with Python $python_version ..." >&2
        "$base_python" -m venv --clear "$1"
    fi
}

# install_packages ENVIRONMENT PIP-ARGUMENT...
install_packages() {
    environment_python=$1/bin/python
    shift
    "$environment_python" -m pip install --quiet --disable-pip-version-check "$@"
}

# use_environment EXTRA installs kdstore in editable mode, without its kernels: see compile_kernels.
use_environment() {
    create_environment .venv
    PATH="$PWD/.venv/bin:$PATH"
    # The copy records what was installed, so that pip runs again only when the requirements change.
    if ! cmp -s pyproject.toml ".venv/installed-$1.toml"; then
        echo "Installing kdstore and its '$1' extra into .venv ..." >&2
        (export HATCH_BUILD_NO_HOOKS=1 && install_packages .venv --upgrade --upgrade-strategy eager --editable ".[$1]")
        cp pyproject.toml ".venv/installed-$1.toml"
    fi
}

# compile_kernels [COMPILER-ARGUMENT...] compiles them unless they are up to date.
# numba has an environment of its own, because it would hold NumPy below its latest release.
compile_kernels() {
    create_environment .venv/compiler
    python -c 'import tomllib
project = tomllib.load(open("pyproject.toml", "rb"))["project"]
print(*project["optional-dependencies"]["dev"], sep="\n")' >.venv/compiler/required.txt
    if ! cmp -s .venv/compiler/required.txt .venv/compiler/installed.txt; then
        echo "Installing the kernel compiler into .venv/compiler ..." >&2
        install_packages .venv/compiler --requirement .venv/compiler/required.txt
        cp .venv/compiler/required.txt .venv/compiler/installed.txt
    fi
    .venv/compiler/bin/python -m kdstore.compiler "$@"
}
