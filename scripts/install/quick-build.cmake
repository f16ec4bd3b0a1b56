# Shortens the build of llama.cpp. CMake reads this file inside llama.cpp's project.
#
# ggml, which does the arithmetic, is compiled as its makers ship it. In the libraries above it,
# files that share their headers are compiled together, and only the code that runs for each token
# or pixel is fully optimized. The names are those of the pinned release. A file that no pattern
# below matches is compiled as it would have been.

# The bindings turn on the `common` library, which is over a third of the build and is never loaded.
set(LLAMA_BUILD_COMMON OFF)

# Compiles a target's sources that match PATTERN as one file, with the optimization flag LEVEL.
function(compile_together target name level pattern)
    get_target_property(folder ${target} SOURCE_DIR)
    get_target_property(sources ${target} SOURCES)
    set(members ${sources})
    list(FILTER members INCLUDE REGEX "(^|/)(${pattern})\\.cpp$")
    if(NOT members)
        return()
    endif()
    list(REMOVE_ITEM sources ${members})
    set(group "${CMAKE_BINARY_DIR}/groups/${target}-${name}.cxx")
    set(includes "")
    foreach(member IN LISTS members)
        cmake_path(ABSOLUTE_PATH member BASE_DIRECTORY "${folder}")
        string(APPEND includes "#include \"${member}\"\n")
    endforeach()
    file(GENERATE OUTPUT "${group}" CONTENT "${includes}")
    set_property(TARGET ${target} PROPERTY SOURCES ${sources} "${group}")
    set_source_files_properties("${group}" TARGET_DIRECTORY ${target} PROPERTIES COMPILE_OPTIONS ${level})
    message(STATUS "Compiling together: ${group}")
endfunction()

# The linker keeps the first copy of a template's code, so the best optimized groups come first.
function(group_sources)
    compile_together(llama step -O3 "llama-(batch|context|cparams|graph|hparams|impl|io|moe-cache)")
    compile_together(llama kv-cache -O3 "llama-(kv-cache|kv-cache-(iswa|dsa|dsa-iswa|msa)|memory.*)")
    compile_together(llama kv-cache-dsv4 -O3 "llama-kv-cache-dsv4")
    compile_together(llama tokens -O3 "llama-(sampler|vocab)|unicode")
    compile_together(llama loading -O1 "llama|llama-(adapter|arch|mmap|model|model-loader)")
    # The models are split where two of them define the same name.
    compile_together(llama models-a-f -O1 "models/[a-f].*")
    compile_together(llama models-g-l -O1 "models/[g-l].*")
    compile_together(llama models-m-z -O1 "models/[m-z].*")
    compile_together(llama unused -O0 "llama-(chat|grammar|model-saver|quant)")
    compile_together(llama tables -O0 "unicode-data")
    if(TARGET mtmd)
        compile_together(mtmd image -O3 "mtmd-image")
        compile_together(mtmd loading -O1 "mtmd|mtmd-(graph|model|subcontext)")
        compile_together(mtmd models -O1 "models/.*")
        compile_together(mtmd audio -O0 "mtmd-audio")
        compile_together(mtmd helpers -O0 "mtmd-helper.*")
    endif()
endfunction()

cmake_language(DEFER DIRECTORY "${CMAKE_SOURCE_DIR}" CALL group_sources)
