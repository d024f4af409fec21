# The training augmentation, without one of its parts or without all. For stages that take images.
No augmentation: {data.augmentation: []}
No flip: {data.augmentation: {flip: false}}
No shift, rotation or zoom: {data.augmentation: {shift: 0, rotation: 0, zoom: 0}}
No contrast or brightness: {data.augmentation: {contrast: 0, brightness: 0}}
