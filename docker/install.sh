#!/bin/sh
# Usage: install.sh PREFIX EXTRAS
# Install this source tree in a new virtual environment, which compiles the kernels.
set -eu
prefix=$1
here=$(cd "$(dirname "$0")" && pwd)

python3 -m venv "$prefix"
"$prefix/bin/pip" install --no-cache-dir --disable-pip-version-check "$here/..${2:+[$2]}"
install -m 755 "$here/with-kernels" "$prefix/bin/"
