# conda env create -f environment.yml, from this directory
name: burgers-rl
channels:
  - conda-forge
dependencies:
  - python=3.14
  - pip
  - pip:
      - -c constraints.txt
      - -e .[phiflow,record]
