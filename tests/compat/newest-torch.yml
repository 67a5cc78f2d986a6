# The newest CPU build of torch.
channels: [conda-forge, nodefaults]
dependencies:
  - python
  - pytorch >=2.14.1 cpu*
  - pip
  - pip: ['backports.zstd; python_version < "3.14"', braceexpand, cloudpickle, crc32c, cramjam, deflate, isal, lz4, packaging, pillow, protobuf, pyarrow, pytest, pytest-timeout, tokenizers, tqdm, urllib3, wcwidth, zstandard]
