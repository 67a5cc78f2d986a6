# The newest CPU build of torch.
channels: [conda-forge, nodefaults]
dependencies:
  - python
  - pytorch >=2.14.1 cpu*
  - pip
  - pip: [braceexpand, cloudpickle, crc32c, packaging, pillow, protobuf, pyarrow, pytest, pytest-timeout, tokenizers, tqdm, urllib3, wcwidth]
