#!/usr/bin/env bash
# `wine.sh DIR` makes DIR/python, a Windows Python with this project and what its tests need, under Wine.
# It needs micromamba, and Debian's packages wine, wine64 and binutils-mingw-w64-x86-64.
set -euo pipefail
project=$(cd "$(dirname "$0")/../.." && pwd)
home=$(mkdir -p "$1" && cd "$1" && pwd)

micromamba create -qy -p "$home/tools" -c conda-forge uv
micromamba create -qy -p "$home/env" -c conda-forge --platform win-64 python=3.12
"$home/tools/bin/uv" pip install -q --python python3 --python-version 3.12 --python-platform x86_64-pc-windows-msvc \
  --target "$home/env/Lib/site-packages" -r "$project/requirements-dev.txt" -e "$project"

# Under Wine 8, platform.machine() hangs in this module, and extensions in Rust miss a library of one function.
rm -f "$home/env/DLLs/_wmi.pyd"
printf 'LIBRARY bcryptprimitives\nEXPORTS\nProcessPrng = advapi32.SystemFunction036\n' >"$home/random.def"
x86_64-w64-mingw32-ld --dll -e 0 -o "$home/env/bcryptprimitives.dll" "$home/random.def"

cat >"$home/python" <<END
#!/usr/bin/env bash
# Wine's C runtime lacks functions that NumPy calls, and its kernel one that PyTorch's OpenMP pins threads with.
export WINEDLLOVERRIDES="mscoree,mshtml=;ucrtbase,msvcp140,vcruntime140,vcruntime140_1=n,b" KMP_AFFINITY=disabled
export WINEPREFIX="$home/prefix" WINEDEBUG=-all WINEPATH="Z:$home/env;Z:$home/env/Library/bin" LC_ALL=C.UTF-8
export PYTHONPATH="Z:$project/src;\${PYTHONPATH:-}"
# Python cannot start on inherited streams.
set -o pipefail
true | wine "$home/env/python.exe" "\$@" 2>&1 | cat
END
chmod +x "$home/python"
