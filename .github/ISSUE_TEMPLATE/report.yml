name: Wrong result, failure or speed report
description: Tell us how dwconv3d did on your model and your machine.
body:
  - type: textarea
    id: what
    attributes:
      label: What happened
      description: What you ran, what you expected, and any error in full.
    validations:
      required: true
  - type: textarea
    id: check
    attributes:
      label: Output of `python -m dwconv3d check`
      description: It names your versions and card, and takes about a minute on a GPU.
      render: text
    validations:
      required: true
  - type: textarea
    id: compare
    attributes:
      label: Report of `dwconv3d.compare`
      description: |
        Run this under your own autocast, then drop `report.json` here. It holds shapes, times and
        versions, and none of your weights or data.

        ```python
        dwconv3d.compare(model, example_input).save("report.json")
        ```
