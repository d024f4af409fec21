# Each camera alone, in training and in testing. The base has both. For stages that take images.
Central view: {data.views: central}
Side view: {data.views: side}
