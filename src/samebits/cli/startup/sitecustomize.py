"""`samebits run` puts this folder on PYTHONPATH, so Python runs this before any script."""

import importlib.util
import json
import os
import sys
import traceback

sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
prefix, *settings = json.loads(os.environ.get("SAMEBITS_RUN", "[null]"))
if prefix == os.path.realpath(sys.prefix):  # Another Python may have neither torch nor samebits.
    try:
        from samebits.torch.process import cover

        cover(*settings)
    except BaseException as error:  # Python would go on, with torch's own kernels.
        is_mistake = isinstance(error, OSError | ValueError)
        text = f"samebits run: {error}" if is_mistake else traceback.format_exc()
        print(text, file=sys.stderr, flush=True)
        os._exit(2)

itself = sys.modules.pop(__name__)
if importlib.util.find_spec(__name__):  # The one that this file hides.
    importlib.import_module(__name__)
else:
    sys.modules[__name__] = itself
