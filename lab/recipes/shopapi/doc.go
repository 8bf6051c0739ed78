// Package shopapi is the client that oapi-codegen generates from shop.yaml.
package shopapi

//go:generate go run github.com/oapi-codegen/oapi-codegen/v2/cmd/oapi-codegen@v2.9.0 -generate types,client -package shopapi -o client.gen.go shop.yaml
