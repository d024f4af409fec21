# The features of one region of the face. For the Quest Pro's activations, ARKit's blendshapes, or action units.
Upper face: {data.features: upper_face}
Lower face: {data.features: lower_face}
