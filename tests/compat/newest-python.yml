# The newest Python that has a CPU build of torch.
channels: [conda-forge, nodefaults]
dependencies:
  - python>=3.14
  - python-gil
  - pytorch=*=cpu_generic*
  - pip
  - pip: [braceexpand, cloudpickle, crc32c, cramjam, isal, lz4, packaging, pillow, protobuf, pyarrow, pyspng-seunglab, pytest, pytest-timeout, tokenizers, tqdm, urllib3, wcwidth, zstandard]
