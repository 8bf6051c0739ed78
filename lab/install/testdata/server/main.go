package main

import (
	"context"
	"fmt"
	"log"

	"github.com/idemhttp/idem/dedupe"
	"github.com/idemhttp/idem/dedupe/sqlite"
)

func main() {
	store, err := dedupe.Open(context.Background(), sqlite.File("inbox.db"))
	if err != nil {
		log.Fatal(err)
	}
	defer store.Close()

	processMessage := func() bool {
		executed, err := store.Once(context.Background(), "consumer", "1", func(context.Context, *dedupe.Tx) error { return nil })
		if err != nil {
			log.Fatal(err)
		}
		return executed
	}
	fmt.Println(processMessage(), processMessage())
}
