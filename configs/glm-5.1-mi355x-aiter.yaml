format: 1
description: GLM-5.1 on one MI355X node, AITER attention
extends: [glm-5.1-mi355x, shared/aiter]
