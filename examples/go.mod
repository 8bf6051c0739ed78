module github.com/idemhttp/idem/examples

go 1.26.0

require (
	github.com/idemhttp/idem v0.0.0
	github.com/idemhttp/idem/dedupe v0.0.0
)

require (
	github.com/mitchellh/colorstring v0.0.0-20190213212951-d06e56a500db // indirect
	github.com/rivo/uniseg v0.4.7 // indirect
	github.com/schollz/progressbar/v3 v3.19.1 // indirect
	github.com/stretchr/testify v1.12.1 // indirect
	golang.org/x/sys v0.49.0 // indirect
	golang.org/x/term v0.44.0 // indirect
)

replace (
	github.com/idemhttp/idem => ../
	github.com/idemhttp/idem/dedupe => ../dedupe
)
