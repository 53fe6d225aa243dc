format: 1
description: DeepSeek-V4 Pro, FP4 experts, unified KV (experimental), on two MI355X nodes
extends: [deepseek-v4-pro-fp4, shared/unified-kv]
