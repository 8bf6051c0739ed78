module github.com/idemhttp/idem/lab/uploads

go 1.27.0

require (
	github.com/idemhttp/idem v0.0.0
	github.com/stretchr/testify v1.12.1
	github.com/tus/tusd/v2 v2.10.4
	golang.org/x/exp v0.0.0-20260813180055-c1d0aacb2297
)

require (
	github.com/cenkalti/backoff/v7 v7.1.5 // indirect
	github.com/google/uuid v1.6.0 // indirect
	go.yaml.in/yaml/v3 v3.0.6 // indirect
)

replace github.com/idemhttp/idem => ../..
