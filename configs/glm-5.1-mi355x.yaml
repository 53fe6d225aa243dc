format: 1
description: GLM-5.1 on one MI355X node, TileLang attention
extends: shared/glm-accuracy-run
