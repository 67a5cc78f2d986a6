# The newest CPU build of torch.
channels: [conda-forge, nodefaults]
dependencies:
  - python
  - pytorch >=2.14.1 cpu*
  - pip
  - pip: ['backports.zstd; python_version < "3.14"', braceexpand, cloudpickle, crc32c, cramjam, isal, lz4, packaging, pillow, protobuf, pyarrow, pyspng-seunglab, pytest, pytest-timeout, tokenizers, tqdm, urllib3, wcwidth, zstandard]
