site_name: ortbridge
site_description: Make any ONNX model trainable
theme:
  name: material
  font: false
  features: [content.code.copy]
hooks: [.ci/docs_site.py]
validation:
  anchors: warn
  unrecognized_links: warn
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_options:
              warn_missing_types: false
              warn_unknown_params: false  # "X_val, y_val: ..." describes two at once
            filters: ["!^_"]
            heading_level: 3
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
