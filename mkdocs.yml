site_name: polyadic
theme: readthedocs
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: numpy
            docstring_options: {warnings: false}
            show_root_heading: true
            show_source: false
            merge_init_into_class: true
            heading_level: 3
nav:
  - index.md
  - Jobs:
      - guide.md
      - missing-cells.md
      - constraints.md
      - losses.md
      - complex.md
      - rank.md
      - parafac2.md
      - plots.md
      - study.md
      - streams.md
      - alerts.md
      - choosing-a-tracker.md
      - corrections.md
      - service.md
      - files.md
      - tables.md
      - results.md
      - large-data.md
      - denoising.md
      - images.md
      - video.md
  - Reference:
      - coming-from.md
      - api.md
      - limits.md
      - saved-format.md
      - benchmarks.md
      - architecture.md
