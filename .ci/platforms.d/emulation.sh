# What the checks of other platforms share. They need Debian, for the emulators, and micromamba, for their Pythons.
# A script sets $prefix, the folder of its Python, and defines the function `emulated_python`.

unset PYTHONDONTWRITEBYTECODE  # The checks start many processes.

# Installs these Debian packages, unless they are there.
need_packages() {
    dpkg --status "$@" >/dev/null 2>&1 && return
    local as_root=()
    [ "$(id -u)" = 0 ] || as_root=(sudo)
    "${as_root[@]}" apt-get update -qq
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "$@" >/dev/null
}

# Installs Python, and any other packages named, for one of conda's platforms.
install_python() {
    command -v micromamba >/dev/null || { echo "This check needs micromamba on the PATH." >&2; exit 1; }
    micromamba create --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge \
        --platform "$1" python=3.11 "${@:2}"
}

# Installs minidl's wheel and what its tests need, for one of uv's platforms, in a folder. More requirements may follow.
install_wheels() {
    python3 -m venv "$scratch/tools"
    "$scratch/tools/bin/pip" install --quiet uv
    printf '%s\n' mpi4py mpich cuda-bindings cuda-pathfinder cuda-toolkit >"$scratch/not-for-the-cpu.txt"
    "$scratch/tools/bin/uv" pip install --quiet --python "$scratch/tools" --python-version 3.11 --python-platform "$1" \
        --target "$2" --only-binary :all: --no-binary minidl --excludes "$scratch/not-for-the-cpu.txt" ".[test]" "${@:3}"
}

# Trains where the checkout cannot be imported, kills and resumes the run, and uses it. It takes `--machine`.
train_and_use() {
    mkdir "$scratch/work"
    (cd "$scratch/work" && emulated_python -P "$checkout/.ci/platforms.d/train.py" "$@")
}

run_tests() {
    emulated_python -m pytest --quiet -p no:cacheprovider -m "not gpu" --durations 5 "$@"
}
