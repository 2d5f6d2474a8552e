"""Python imports this at start, so that workers and other child processes get values too."""

import os
import traceback

if os.environ.get("STANDIN_GPUS"):
    try:
        import dtorch_standin  # noqa: F401
    except Exception:  # Python would go on, with kernels that compute nothing
        traceback.print_exc()
        os._exit(1)
