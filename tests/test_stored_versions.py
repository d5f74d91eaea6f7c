"""Every format that robowb writes has a fixture in its current version."""

import ast
import importlib
import json
import re
import zipfile

import h5py
import numpy as np
import pyarrow.parquet as pq
from commands import ROOT

from robowb.base.files import digest
from robowb.base.seeds import FINAL_SEEDS


def in_json(file):
    return json.loads(file.read_text())["format"]


def of_method(file):
    return json.loads(file.read_text())["method"]["format"]


def of_rollouts(file):
    return json.loads(file.read_text().partition("\n")[0])["format"]


def hdf5_record(file):
    with h5py.File(file) as opened:
        return json.loads(opened.attrs["robowb"])


def of_pack(file):
    with zipfile.ZipFile(file) as archive:
        return json.loads(archive.read("pack/pack.json"))["format"]


def of_codes(file):
    return json.loads(pq.read_schema(file).metadata[b"robowb"])["format"]


def of_demonstrations(file):
    with np.load(file) as arrays:
        return json.loads(str(arrays["metadata_json"]))["robowb_format"]


def of_journal(file):
    """The version is only in the digest that names a batch."""
    seeds = list(FINAL_SEEDS[:2])
    return next(n for n in range(100) if file.stem.endswith(digest(n, seeds)))


#: For each constant, its files in a release's folder, and what reads a file's version.
FIXTURES = {
    "analysis.groups.PROBES_FORMAT": ("methods/*/media/*/probes.*.json", in_json),
    "data.cache.CACHE_FORMAT": ("cache/*/*/recipe.json", in_json),
    "data.readers.lerobot_meta.RECORD_FORMAT": ("edited/lerobot/meta/robowb.json", in_json),
    "data.readers.hdf5.FLAT_FORMAT": ("dataset/data.h5", lambda file: hdf5_record(file)["format"]),
    "data.readers.webdataset.PACK_FORMAT": ("edited/webdataset/manifest.json", in_json),
    "envs.collect.COLLECTION_FORMAT": (
        "dataset/data.h5",
        lambda file: hdf5_record(file)["collected"]["format"],
    ),
    "envs.journal.JOURNAL_FORMAT": ("interrupted/.journal/*.json", of_journal),
    "experiment.export.EXPORT_FORMAT": ("policies/dagger/robowb.json", in_json),
    "experiment.load.EVALUATION_FORMAT": ("run/evaluations/*/*.json", in_json),
    "experiment.method_store.METHOD_FORMAT": ("own/*/manifest.json", of_method),
    "jobs.pack.PACK_FORMAT": ("pack.zip", of_pack),
    "methods.babyai.data.DEMONSTRATIONS_FORMAT": ("cache/babyai/*/*.npz", of_demonstrations),
    "methods.cte.codes.CODES_FORMAT": ("codes.parquet", of_codes),
    "methods.prise.vocabulary_store.VOCABULARY_FORMAT": ("methods/*/vocabularies/*/*", in_json),
    "methods.vla.lerobot.EXPORT_FORMAT": ("policies/vla/config.json", in_json),
    "methods.world_model.stable.CHECKPOINT_FORMAT": ("policies/world_model/robowb.json", in_json),
    "policy.lerobot.SPEC_FORMAT": ("policies/lerobot/robowb_spec.json", in_json),
    "robot.record.TRIALS_FORMAT": ("trials/trials.json", in_json),
    "runs.checkpoints.CHECKPOINT_FORMAT": ("own/*/checkpoints/*/config.json", in_json),
    "runs.contract.INPUTS_FORMAT": ("own/*/inputs.json", in_json),
    "runs.folder.RUN_FORMAT": ("run/manifest.json", in_json),
    "runs.job_record.JOB_RECORD_FORMAT": ("sweep/*/.job.json", in_json),
    "runs.job_record.SWEEP_FORMAT": ("sweep/sweep.json", in_json),
    "runs.rollout_folder.PLAYED_FORMAT": ("played/played.json", in_json),
    "runs.rollouts.ROLLOUTS_FORMAT": ("played/*.jsonl", of_rollouts),
    "runs.rounds.ROUND_FORMAT": ("own/*/rounds/*/round.json", in_json),
    "runs.search_record.SEARCH_FORMAT": ("search/trials/search.json", in_json),
}


def current_formats():
    """The value of each constant whose name ends in FORMAT, by its module and its name."""
    found = {}
    for file in (ROOT / "robowb").rglob("*.py"):
        if "FORMAT" not in (source := file.read_text()):
            continue
        parts = file.relative_to(ROOT / "robowb").with_suffix("").parts
        module = ".".join(parts).removesuffix(".__init__")
        for node in ast.walk(ast.parse(source)):
            match node:
                case ast.Name(name, ast.Store()) if re.fullmatch(r"[A-Z_]*FORMAT", name):
                    value = getattr(importlib.import_module(f"robowb.{module}"), name)
                    found[f"{module}.{name}"] = value
    return found


def test_the_current_version_of_each_format_has_a_fixture():
    formats = current_formats()
    assert formats.keys() == FIXTURES.keys(), "Say in FIXTURES where each format is stored."
    lacking = {
        name: formats[name]
        for name, (pattern, version_of) in FIXTURES.items()
        if formats[name] not in map(version_of, ROOT.glob(f"tests/stored/*/{pattern}"))
    }
    assert lacking == {}, "Add a folder to tests/stored with scripts/store_fixtures.py."
