"""Writes and reads the run directory, which holds all that a run has produced. Nothing in it is pickled or executed.

Its files, each with the module that handles it:

- run.json, the record (`run_record`): the format version, the variants, and the checksums of other files. A reader
  starts with `run_record.read_record`.
- spec.tg (`run_record.load_saved_spec`): the text of the spec.
- results.safetensors (`result_files`, `results`): test predictions and training histories, for the report.
- A directory of models for each variant (`model_files`): a safetensors file for each replica, which is one fold, seed
  and member, and the description that they share: features.json and architecture.json (`architecture_file`).
- files/ (`model_files`): copies of the lexicons, word vectors and local models that sources read.
- Checkpoints (`checkpoint_store`), from which an unfinished run resumes.

`serialization` converts values to safetensors, and `migration` reads older formats. `locking` keeps two runs out of one
directory. A fingerprint (`fingerprint`) is a hash of a function that a user has registered. `overwriting` protects
existing files from a command's output.
"""
