"""Read and write the files that runs and sweeps leave on disk.

Two rules hold throughout. A crash at any moment leaves either the old or the new version of a file,
and a file that the user wrote or edited is never overwritten.

- `atomic_write` and `growing_file` replace and extend files crash-safely.
- `lock` ensures that only one process writes to a run's folder.
- `checkpoint` is the checkpoint's file format, and `migrations` upgrades its older versions.
- `run_folder` names, finds and prunes the checkpoints of a run.
- `status_files` reads and writes `status.yaml` and `sweep.yaml`.
- `provenance_record` reads and writes `provenance.yaml` and the copies of source files.
- `run_identity` and `fingerprint_record` compare runs by their saved settings and code digests.
- `outputs` writes reports and exports.

Only `checkpoint`, `migrations` and `run_folder` import torch, so reports can be made without it.
"""
