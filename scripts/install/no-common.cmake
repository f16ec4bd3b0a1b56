# The bindings turn on llama.cpp's `common` library, which is over a third of the build and is
# never loaded. CMake reads this file inside llama.cpp's project, where it hides their setting.
set(LLAMA_BUILD_COMMON OFF)
