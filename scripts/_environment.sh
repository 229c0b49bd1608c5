# Sourced by the other scripts. `use_environment NAME EXTRAS [PACKAGE...]` installs this checkout into the
# virtual environment .venv-NAME, and puts that first on the PATH.

cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit

use_environment() {
    local folder="$PWD/.venv-$1"
    [ -f "$folder/pyvenv.cfg" ] || "${PYTHON:-$(command -v python3 || command -v python)}" -m venv "$folder"
    PATH="$folder/bin:$folder/Scripts:$PATH"
    # Installing again is slow, and needed only when the dependencies change.
    if ! cmp -s pyproject.toml "$folder/installed.toml"; then
        echo "Installing into $folder" >&2
        python -m pip install --quiet --editable ".$2" "${@:3}"
        cp pyproject.toml "$folder/installed.toml"
    fi
}
