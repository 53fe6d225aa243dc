format: 1
description: GLM-5.1 on one MI300X node, AITER attention
extends: [glm-5.1-mi300x, shared/aiter]
