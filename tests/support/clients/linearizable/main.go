// Checks with Porcupine that a history of reads and writes, as JSON on standard input, is linearizable.
package main

import (
	"encoding/json"
	"fmt"
	"log"
	"os"
	"time"

	"github.com/anishathalye/porcupine"
)

type operation struct {
	Key, Value string
	IsWrite    bool `json:"is_write"`
	Start, End int64
}

var register = porcupine.Model{
	Init: func() interface{} { return "" },
	Step: func(state, input, _ interface{}) (bool, interface{}) {
		it := input.(operation)
		return it.IsWrite || it.Value == state, it.Value
	},
}

func main() {
	var history []operation
	if err := json.NewDecoder(os.Stdin).Decode(&history); err != nil {
		log.Fatal(err)
	}
	byKey := map[string][]porcupine.Operation{}
	for _, it := range history {
		byKey[it.Key] = append(byKey[it.Key], porcupine.Operation{Input: it, Call: it.Start, Return: it.End})
	}
	for key, operations := range byKey {
		if result := porcupine.CheckOperationsTimeout(register, operations, time.Minute); result != porcupine.Ok {
			fmt.Println(key, result)
			return
		}
	}
	fmt.Println(porcupine.Ok)
}
