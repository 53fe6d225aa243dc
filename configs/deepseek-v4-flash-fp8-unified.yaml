format: 1
description: DeepSeek-V4 Flash, FP8 experts, unified KV (experimental), on two MI355X nodes
extends: [deepseek-v4-flash-fp8, shared/unified-kv]
