"""The CMake package of a generated folder, for `add_subdirectory` and for `find_package`."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from .embedding import source_name


class _Dependency(NamedTuple):
    find: str
    link: str


# None is required, so that a folder with several platforms configures wherever one of them is installed.
_DEPENDENCIES = {
    "cuda": _Dependency("find_package(CUDAToolkit QUIET)", "CUDA::cuda_driver"),
    "hip": _Dependency("find_package(hip CONFIG QUIET PATHS ENV ROCM_PATH /opt/rocm)", "hip::host"),
    "host": _Dependency(
        "find_package(OpenMP QUIET COMPONENTS CXX)", "${CMAKE_DL_LIBS} $<TARGET_NAME_IF_EXISTS:OpenMP::OpenMP_CXX>"
    ),
}


def config_name(namespace: str) -> str:
    return f"{namespace}Config.cmake"


def platform_macro(platform: str) -> str:
    """Chooses the launcher of a header that has several platforms."""
    return f"TILEPICK_{platform.upper()}"


def config(namespace: str, platforms: Collection[str], *, embed: bool) -> Iterator[str]:
    yield f"if(TARGET {namespace}::select)\n  return()\nendif()\n"
    yield from _interface(namespace, "select", "TILEPICK_NO_LAUNCHER")
    for platform in platforms:
        target, dependency = f"{namespace}_{platform}", _DEPENDENCIES[platform]
        yield f"\n{dependency.find}"
        yield from _interface(namespace, platform, platform_macro(platform))
        yield f"target_link_libraries({target} INTERFACE {dependency.link})"
        if embed:
            source = f'"${{CMAKE_CURRENT_LIST_DIR}}/{source_name(namespace, platform)}"'
            yield f"add_library({target}_code STATIC EXCLUDE_FROM_ALL {source})"
            yield f"set_target_properties({target}_code PROPERTIES POSITION_INDEPENDENT_CODE ON)"
            yield f"target_link_libraries({target} INTERFACE {target}_code)"
        if len(platforms) == 1 and namespace not in ("select", platform):
            yield f"add_library({namespace}::{namespace} ALIAS {target})"


def _interface(namespace: str, name: str, macro: str) -> Iterator[str]:
    target = f"{namespace}_{name}"
    yield f"add_library({target} INTERFACE)"
    yield f"add_library({namespace}::{name} ALIAS {target})"
    yield f'target_include_directories({target} SYSTEM INTERFACE "${{CMAKE_CURRENT_LIST_DIR}}")'
    yield f"target_compile_features({target} INTERFACE cxx_std_17)"
    yield f"target_compile_definitions({target} INTERFACE {macro})"


def lists(configs: Collection[str]) -> Iterator[str]:
    """CMakeLists.txt, for all the namespaces in the folder."""
    yield "cmake_minimum_required(VERSION 3.18)"
    yield from (f'include("${{CMAKE_CURRENT_LIST_DIR}}/{name}")' for name in sorted(configs))
