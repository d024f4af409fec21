# What the direction of gaze contributes. For the Quest Pro's activations, or ARKit's blendshapes.
Without gaze: {data.features: [upper_face, lower_face]}
Gaze only: {data.features: gaze}
