package main

import (
	"context"
	"fmt"
	"log"
	"net"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/idemhttp/idem/dedupe"
	"github.com/idemhttp/idem/dedupe/dedupegrpc"
	"github.com/idemhttp/idem/dedupe/sqlite"
)

// A shop implements a generated service that grpc-go includes.
type shop struct {
	grpc_testing.UnimplementedTestServiceServer
}

func (shop) UnaryCall(ctx context.Context, request *grpc_testing.SimpleRequest) (*grpc_testing.SimpleResponse, error) {
	item := string(request.GetPayload().GetBody())
	id, err := insertOrder(ctx, item)
	if item == "gold" {
		err = status.Error(codes.OutOfRange, "declined")
	}
	return &grpc_testing.SimpleResponse{ServerId: fmt.Sprint("order ", id)}, err
}

func main() {
	store, err := dedupe.Open(context.Background(), sqlite.File("shop.db"))
	if err != nil {
		log.Fatal(err)
	}
	defer store.Close()
	if _, err := store.DB().Exec(`CREATE TABLE orders (id INTEGER PRIMARY KEY, item TEXT)`); err != nil {
		log.Fatal(err)
	}

	server := grpc.NewServer(grpc.UnaryInterceptor(dedupegrpc.UnaryServerInterceptor(store, func(context.Context) string { return "alice" })))
	grpc_testing.RegisterTestServiceServer(server, shop{})
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	go server.Serve(listener)
	defer server.Stop()

	conn, err := grpc.NewClient("passthrough:///"+listener.Addr().String(), grpc.WithNoProxy(), grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		log.Fatal(err)
	}
	defer conn.Close()
	for _, item := range []string{"tea", "tea", "gold", "coffee"} {
		ctx := metadata.AppendToOutgoingContext(context.Background(), "idempotency-key", item)
		response, err := grpc_testing.NewTestServiceClient(conn).UnaryCall(ctx, &grpc_testing.SimpleRequest{Payload: &grpc_testing.Payload{Body: []byte(item)}})
		if err != nil {
			fmt.Println(status.Code(err))
		} else {
			fmt.Println(response.GetServerId())
		}
	}
}

func insertOrder(ctx context.Context, item string) (id int, err error) {
	err = dedupe.TxFrom(ctx).QueryRowContext(ctx, `INSERT INTO orders (item) VALUES ($1) RETURNING id`, item).Scan(&id)
	return id, err
}
