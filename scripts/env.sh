# Sourced by the other scripts: makes the virtual environment and installs tidegate into it.
# PYTHON chooses the interpreter and VENV the folder.
cd "$(dirname "$0")/.."
VENV=${VENV:-.venv}
[ -x "$VENV/bin/python" ] || "${PYTHON:-python3}" -m venv "$VENV"
VENV=$(cd "$VENV" && pwd)
PATH=$VENV/bin:$PATH

install() {
    python -m pip install --quiet "pip>=25.1"
    python -m pip install --quiet "$@"
}
