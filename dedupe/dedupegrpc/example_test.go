package dedupegrpc_test

import (
	"context"
	"log"

	"google.golang.org/grpc"

	"github.com/idemhttp/idem/dedupe"
	"github.com/idemhttp/idem/dedupe/dedupegrpc"
	"github.com/idemhttp/idem/dedupe/sqlite"
)

func ExampleUnaryServerInterceptor() {
	store, err := dedupe.Open(context.Background(), sqlite.File("shop.db"))
	if err != nil {
		log.Fatal(err)
	}
	defer store.Close()

	server := grpc.NewServer(grpc.ChainUnaryInterceptor(authenticate, dedupegrpc.UnaryServerInterceptor(store, getAccountID)))
	defer server.GracefulStop()
}
