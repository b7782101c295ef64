import hashlib
import json

import numpy as np

from pipelines.guard.settings import SETTINGS_FILE_NAME, GuardSettings


def rewrite_bundle_file(bundle, name, **arrays):
    """Replace the file `name` with `arrays` and update the checksums, so only its content is
    invalid.
    """
    settings = GuardSettings.read(bundle) if (bundle / SETTINGS_FILE_NAME).exists() else None
    np.savez(bundle / name, **arrays)
    manifest = json.loads((bundle / "bundle.json").read_bytes())
    manifest["checksums"][name] = hashlib.sha256((bundle / name).read_bytes()).hexdigest()
    (bundle / "bundle.json").write_text(json.dumps(manifest))
    if settings:
        settings.write(bundle)
