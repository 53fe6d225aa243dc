format: 1
description: DeepSeek-V4 Pro, FP8 experts, unified KV (experimental), on two MI355X nodes
extends: [deepseek-v4-pro-fp8, shared/unified-kv]
