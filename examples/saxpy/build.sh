#!/bin/sh
# Rebuilds saxpy.wasm. On Debian 12 it needs:
#   apt-get install clang lld wasi-libc libclang-rt-14-dev-wasm32
set -eu

cd "$(dirname "$0")"
clang --target=wasm32-wasi -std=c11 -O2 -Wall -Wextra -Werror -I ../../include \
    -Wl,--strip-all -o saxpy.wasm saxpy.c
chmod a-x saxpy.wasm
