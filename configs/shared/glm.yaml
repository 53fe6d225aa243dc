format: 1
extends: shared/hisparse
flags:
  model-path: zai-org/GLM-5.1-FP8
  tool-call-parser: glm47
  reasoning-parser: glm45
