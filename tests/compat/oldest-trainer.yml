# The oldest transformers, which loads no checkpoint's optimizer with a torch before 2.6, and
# calls on what Accelerate has only since 1.3. The oldest deltalake is here too, as it needs
# Python 3.11.
channels: [conda-forge, nodefaults]
dependencies:
  - python=3.11
  - pytorch=2.6.0=cpu_generic*
  - pip
  - pip:
      - accelerate==1.3.0
      - deltalake==1.7.0
      - transformers==4.57.1
      - urllib3
      - wcwidth
      - backports.zstd==1.0.0
      - cramjam==2.11.0
      - deflate==0.8.0
      - isal==1.7.0
      - zstandard==0.23.0
      - lz4==4.3.3
      - braceexpand
      - cloudpickle
      - fsspec
      - pillow
      - pyarrow
      - crc32c
      - protobuf
      - pytest
      - pytest-timeout
