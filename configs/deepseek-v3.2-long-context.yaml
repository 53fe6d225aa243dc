format: 1
description: DeepSeek-V3.2 for many long requests on one node
extends: [shared/hisparse, shared/long-context]
flags:
  model-path: deepseek-ai/DeepSeek-V3.2
  tool-call-parser: deepseekv32
  reasoning-parser: deepseek-v3
