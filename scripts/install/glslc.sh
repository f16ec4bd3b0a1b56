#!/usr/bin/env bash
# Stands in for conda-forge's glslc, which fails to optimize the cooperative-matrix shaders.
# A shader that it cannot optimize is compiled without -O, and the driver optimizes it instead.
glslc=$VULKAN_SDK/bin/glslc
unoptimized=()
for argument in "$@"; do
    [ "$argument" = -O ] || unoptimized+=("$argument")
done

if [ -n "${FOR_LAVAPIPE:-}" ]; then
    # Lavapipe's speed means nothing, so the build is kept short: no extension, and no optimizing.
    if [[ ${!#} == */feature-tests/* ]]; then
        sed -n 's/^#extension *\([A-Za-z0-9_]*\).*/extension not supported: \1/p' "${!#}" >&2
        exit 1
    fi
elif [ ${#unoptimized[@]} -lt $# ] && "$glslc" "$@" 2>/dev/null; then
    exit 0
fi
exec "$glslc" "${unoptimized[@]}"
