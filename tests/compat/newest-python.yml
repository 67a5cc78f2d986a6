# The newest Python that has a CPU build of torch.
channels: [conda-forge, nodefaults]
dependencies:
  - python>=3.14
  - python-gil
  - pytorch=*=cpu_generic*
  - pip
  - pip: [braceexpand, cloudpickle, crc32c, cramjam, deflate, isal, lz4, packaging, pillow, protobuf, pyarrow, pytest, pytest-timeout, tokenizers, tqdm, urllib3, wcwidth, zstandard]
