# The floors in pyproject.toml. Those of the Trainer are in oldest-trainer.yml.
channels: [conda-forge, nodefaults]
dependencies:
  - python=3.10
  - pytorch=2.4.0=cpu_generic*
  - numpy=1.26.4
  - pip
  - pip:
      - accelerate==1.1.0
      - backports.zstd==1.0.0
      - isal==1.7.0
      - zstandard==0.23.0
      - lz4==4.3.3
      - braceexpand==0.1.7
      - cloudpickle==3.0.0
      - lightning==2.5.3
      - matplotlib==3.6.0
      - numpy==1.26.4
      - packaging==22.0
      - pillow==10.0.0
      - pyarrow==25.0.0
      - tokenizers==0.20.0
      - torchdata==0.11.0
      - tqdm==4.60.0
      - urllib3==2.2.0
      - wcwidth==0.2.13
      - crc32c
      - protobuf
      - pytest
      - pytest-timeout
