"""Write one pinned model of each estimator with joblib and with skops.

Run it with the release installed that wrote the first archive:

    python tests/serialization/generate_file_fixtures.py data/format_N.zip data/files_N.zip

Each file holds a dictionary of models, whose keys are entries of the first archive.
"""

import io
import pickle
import sys
import zipfile

import joblib
import skops.io

CASE_NAMES = [
    "auditor, dirty table",
    "classifier, discrete",
    "clustering, plain",
    "compressed, linkage",
    "compressor, plain",
    "density",
    "drift test",
    "energy test",
    "family",
    "filter, linkage",
    "k-PDTM",
    "offset",
    "persistence",
    "scorer, local, duplicates",
    "signatures",
    "test, split",
    "transformer, plain",
]

if __name__ == "__main__":
    with zipfile.ZipFile(sys.argv[1]) as archive:
        models = {name: pickle.loads(pickle.loads(archive.read(name))[0]) for name in CASE_NAMES}
    joblib_file = io.BytesIO()
    joblib.dump(models, joblib_file)
    with zipfile.ZipFile(sys.argv[2], "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("models.joblib", joblib_file.getvalue())
        archive.writestr("models.skops", skops.io.dumps(models))
