format: 1
flags:
  dsa-prefill-backend: aiter
  dsa-decode-backend: aiter
