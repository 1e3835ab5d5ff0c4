# Sourced by the other scripts: makes the virtual environment, and a folder SCRATCH that goes when they end.
# PYTHON chooses the interpreter and VENV the folder.
cd "$(dirname "$0")/.."
VENV=${VENV:-.venv}
[ -x "$VENV/bin/python" ] || "${PYTHON:-python3}" -m venv "$VENV"
VENV=$(cd "$VENV" && pwd)
PATH=$VENV/bin:$PATH
SCRATCH=$(mktemp -d)
trap 'rm -rf "$SCRATCH"' EXIT

install() {
    python -m pip install --quiet "pip>=25.1"
    python -m pip install --quiet "$@"
}

install_for_tests() {
    install --editable ".[all]" --group test "$@"
    scripts/servers "$VENV"
}
