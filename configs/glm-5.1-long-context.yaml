format: 1
description: GLM-5.1 for many long requests on one node
extends: [shared/glm, shared/long-context]
