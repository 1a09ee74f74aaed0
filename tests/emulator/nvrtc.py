"""Has CuPy compile its kernels to PTX, and keeps the results in the emulator's cache.

CuPy's own cache would not do: its keys hold the paths of the headers, which differ between
virtual environments.
"""

import atexit
import pickle
import shutil
import tempfile
import threading

from tests.emulator import cache

# CUB is compiled into CuPy as machine code, so it is switched off.
ENVIRONMENT = {"CUPY_COMPILE_WITH_PTX": "1", "CUPY_CACHE_IN_MEMORY": "1", "CUPY_ACCELERATORS": ""}


def use_shared_cache() -> None:
    import cupy
    from cupy.cuda import compiler

    compile_uncached = compiler._compile_using_nvrtc_no_warning
    versions = f"{cupy.__version__} {cupy.cuda.nvrtc.getVersion()}"
    # Precompiled headers halve the time and give the same PTX. They serve only this process.
    headers, one_at_a_time = tempfile.mkdtemp(prefix="nvrtc-"), threading.Lock()
    atexit.register(shutil.rmtree, headers, ignore_errors=True)

    def compile_cached(source, options=(), arch=None, filename="", name_expressions=None, *rest):
        def create(path):
            faster = (*options, "--pch", f"--pch-dir={headers}")
            with one_at_a_time:
                result = compile_uncached(source, faster, arch, filename, name_expressions, *rest)
            path.write_bytes(pickle.dumps(result))

        settings = [option for option in options if not option.startswith("-I")]
        key = cache.digest(versions, source, str(arch), *settings, *(name_expressions or ()))
        return pickle.loads(cache.cached(f"{key}.nvrtc", create).read_bytes())

    compiler._compile_using_nvrtc_no_warning = compile_cached
